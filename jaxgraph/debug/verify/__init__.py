"""`Model.verify`: the search for the cause of a mismatch."""
