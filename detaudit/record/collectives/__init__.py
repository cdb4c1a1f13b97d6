"""Records what ranks send each other, and what they get once the work is done."""
