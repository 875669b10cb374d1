"""The one error for a fault of the infrastructure, which must never become a reward or text for the model."""


class InfrastructureFault(BaseException):
    """A sandbox, a service or an environment was lost, so the work that used it is done again.

    It is no Exception, so that the handlers of a workflow, a tool or a reward let it through.
    """
