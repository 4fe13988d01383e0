"""`metal-plugin report`: the checks that only a Mac can make, in one file to attach to an issue."""
