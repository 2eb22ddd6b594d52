"""The base of each group of settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
