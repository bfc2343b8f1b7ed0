"""The HTML report. Python works out every figure, and the page's script only draws them."""
