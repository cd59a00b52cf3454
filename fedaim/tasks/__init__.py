"""One module for each task. `fedaim.settings.catalog` names them, and nothing imports them."""
