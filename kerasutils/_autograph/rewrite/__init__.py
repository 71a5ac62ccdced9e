"""From the source of a function to code that calls the operators. Nothing here sees a tensor."""
