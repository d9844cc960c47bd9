"""What all simulated servers have in common."""

from tests.support.world.clock import MOMENT_S


class Server:
    """A subclass has `use_of`, `listing`, `examine`, `serve`, `is_busy`, `unload`, `bytes_on` and `bytes_of`."""

    # A test may set any of these on a server.
    answers = True  # Whether it answers a request for its list.
    list_s = MOMENT_S  # From a request for its list to the moment that the list shows.
    list_late_s = 0.0  # From that moment until the list arrives.
    answer_s = MOMENT_S  # From a request to unload to its answer.
    leave_s = MOMENT_S  # From a request to unload until the model is gone. With None, the model stays.
    error = None  # Its answer to a request to unload or to restore, which then does nothing.
    times_out = False  # A request to unload gets no answer, but is carried out.
    load_s = 2.0

    def __init__(self, world, traits):
        self.world = world
        self.traits = traits
        self.sizes = {}  # The GiB that each model really takes.
        self.estimates = {}  # The GiB that the server's adapter expects, where that differs. None is no estimate.
        self.failed = {}

    def hang_up(self, ticket):
        """Learns that the client of a request has gone."""

    def meet_new_daemon(self):
        """Forgets what its adapter had learnt."""

    def runners(self):
        return []

    def processes(self):
        """Returns the fields of each of its processes, with that process's bytes by GPU."""
        return []

    def bytes_on_cpu(self):
        return 0
