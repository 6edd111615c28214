"""The course's figures. `style` is their one look, and `live` gives any of them controls."""
