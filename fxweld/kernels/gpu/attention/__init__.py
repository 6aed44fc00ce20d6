"""Flash attention, and the rotary embedding that comes before it."""
