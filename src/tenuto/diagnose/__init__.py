"""Tools that explain speed: `tenuto plan`, `doctor`, `bench` and `calibrate`."""
