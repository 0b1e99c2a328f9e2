"""Where a user's code joins a Trainer's run."""


class Hook:
    pass
