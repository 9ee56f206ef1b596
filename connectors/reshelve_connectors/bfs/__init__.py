"""Alfresco's bulk filesystem import format."""
