"""Find, edit and render the files that hold a launch, and write all of a set or none."""
