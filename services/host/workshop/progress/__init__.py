"""Works out how fast each running job is going, and how far it has to go."""
