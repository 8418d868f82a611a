"""What people look at: listings and terminal tables. Private."""
