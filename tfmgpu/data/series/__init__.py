"""Time series: reading their files, and the problem of forecasting them."""
