# shelf/shelf_output.py
import polars as pl

from reshelve.connector import TITLE, Layout, NameRule, Sidecars
from reshelve.schema import IS_VERSION, NTH
from reshelve_connectors.local_output import LocalOutput


class JsonOutput(LocalOutput):
    """Each file, with its name and its mappings in NAME.meta.json."""

    @property
    def layout(self):
        repairs = [(r"[\x00/]|^\.*$", "_"), (r"(?i)\.(meta\.json)", "_${1}")]
        names = NameRule(repairs, limit=230, encoding="utf-8")
        return Layout(titles=names, file_names=names, sidecar_suffix=".meta.json", crowded=10_000)

    def version_suffix(self):
        return pl.when(IS_VERSION).then(".v" + pl.col(NTH).cast(pl.String))

    def sidecars(self, schema, mapped, carried):
        columns = {"name": TITLE, **mapped}
        record = pl.struct(pl.col(column).alias(key) for key, column in columns.items())
        sidecar = record.struct.json_encode().cast(pl.Binary)
        return Sidecars(
            inputs=list(columns.values()),
            signature=f"json 1 {list(columns)}",
            fault=pl.lit(None, pl.String),
            render=lambda frame: frame.select(sidecar).to_series(),
        )
