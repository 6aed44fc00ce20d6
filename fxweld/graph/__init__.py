"""Tools that read and edit an FX graph. They know nothing of our ops."""
