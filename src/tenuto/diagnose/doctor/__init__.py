"""Why is it slow? Findings about the machine, the build and a model, with evidence and fixes."""

from tenuto.diagnose.doctor.examination import Diagnosis, examine

__all__ = ["Diagnosis", "examine"]
