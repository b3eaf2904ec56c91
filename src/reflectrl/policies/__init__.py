"""Linear, MLP, table and program policies: act, describe, store and export."""
