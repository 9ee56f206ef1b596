"""Operations on directories and version series that several steps share."""
