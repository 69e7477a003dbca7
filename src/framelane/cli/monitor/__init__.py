"""How `framelane ls` and `framelane top` draw what `framelane.monitor` finds."""
