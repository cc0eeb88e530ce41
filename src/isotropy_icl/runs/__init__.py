"""Planning, computing, storing and verifying units. Nothing here knows a particular experiment."""
