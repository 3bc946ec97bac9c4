"""One file for each library's packed weights: how to recognise, dequantize and load them."""
