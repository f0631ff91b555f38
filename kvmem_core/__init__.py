"""The inside of kvmem. Programs import `kvmem`; nothing here is a public name."""
