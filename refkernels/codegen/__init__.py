"""From named digits to proved index functions, guards and tensor maps."""
