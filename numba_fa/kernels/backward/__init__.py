"""The backward kernels. Start with `simple`, then `derivatives`, then `tasks`."""
