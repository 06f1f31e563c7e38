"""What a run is: dataclasses, their checks, the registry of config functions and their flags."""
