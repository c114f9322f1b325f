"""gres-plus: the method, its critic, its exploration noise and its update."""
