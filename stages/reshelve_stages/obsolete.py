"""Documents older than a date or an age."""

from datetime import time
from typing import ClassVar, Literal

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.options.dates import DateOrAge, is_unreliable_date, resolve_date
from reshelve.stage import FINDING, ColumnStage, Rule, Scope

_LABELS = {"modified": "Date Updated", "created": "Date Created"}


class Obsolete(Rule, ColumnStage):
    """Adds isObsolete, obsoleteField, obsoleteBefore and hasDoubtfulDate.

    A date that is missing, in the future or a system's zero is doubtful, and never obsolete.
    """

    #: A date such as 2018-01-01, or an age such as "7 years", in days, weeks, months or years.
    before: DateOrAge
    #: The date field to compare.
    field: Literal["modified", "created"] = "modified"

    flag: ClassVar[str | None] = "isObsolete"
    time_dependent_fields: ClassVar[tuple[str, ...]] = ("obsoleteBefore",)
    finding_code: ClassVar[str] = ErrorCode.OBSOLETE

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        context = scope.context
        cutoff = resolve_date(self.before, context.now)
        display_cutoff = cutoff.date() if cutoff.time() == time() else cutoff
        has_doubtful_date = is_unreliable_date(pl.col(self.field), context.now)
        is_obsolete = ~has_doubtful_date & (pl.col(self.field) < cutoff)
        # The reason quotes the rule, not the cutoff date, so that it is stable between runs.
        rule_text = (
            f"more than {self.before.removesuffix(' ago').strip()} ago"
            if isinstance(self.before, str)
            else f"before {display_cutoff}"
        )
        return {
            FINDING: pl.when(is_obsolete).then(pl.lit(f"obsolete: {self.field} {rule_text}")),
            "isObsolete": is_obsolete,
            "obsoleteField": pl.lit(_LABELS[self.field]),
            "obsoleteBefore": pl.lit(display_cutoff.isoformat()),
            "hasDoubtfulDate": has_doubtful_date,
        }
