"""Every name that crosses a process boundary, declared once. It needs only the standard library."""
