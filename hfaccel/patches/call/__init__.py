"""One generate() call: its arguments, its plan, its callbacks and what it borrows."""
