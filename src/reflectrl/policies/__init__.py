"""Linear, table and MLP policies: act, describe, store and export."""
