"""Every event, declared once as a TypedDict. `validation` derives the marshmallow schemas from these."""
