"""Pipeline stages of any modules, and the schedules that run them."""
