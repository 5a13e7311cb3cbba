"""Where each loop over a `Dataset.dataloader` begins."""

from capflow.errors import UsageError
from capflow.loading.arguments import whole_number
from capflow.loading.sampler import Step


class Epochs:
    """A loop begins at a state that was just loaded, else at the epoch asked for, else at the one after the last.

    A resumed trainer may number its epochs otherwise than the state does: Fabric starts again from 0, and Lightning
    counts an epoch that `max_steps` cut short as done. The state wins, and the trainer's numbers count on from it.
    """

    def __init__(self, first: Step) -> None:
        self.current = first
        self._loaded: Step | None = None
        self._asked: int | None = None
        self._ahead_of_trainer = 0
        # False while Accelerate runs the loop, as `current` then does not follow the batches.
        self._counted = True

    def ask_for(self, epoch: int) -> None:
        self._asked = whole_number("epoch", epoch)

    def load(self, step: Step) -> None:
        self._loaded, self._asked, self._ahead_of_trainer = step, None, 0

    def place(self) -> Step:
        """The step that comes next, if the loop under way goes on."""
        if self._loaded is not None:
            return self._loaded
        if not self._counted:
            raise UsageError(
                "Accelerate reads these batches through a loader of its own, so this one cannot tell how many were "
                "used; save the epoch and step yourself, and resume with set_epoch and skip_first_batches"
            )
        if self._asked is not None:
            return self.current._replace(epoch=max(self._asked + self._ahead_of_trainer, 0), position=0)
        return self.current

    def begin(self) -> Step:
        """The first step of a new loop, which then moves `current` on as it hands over each batch."""
        self._counted = True
        first = self.place()
        if self._loaded is None:
            first = first.next_epoch() if first.position else first
        elif self._asked is not None:
            self._ahead_of_trainer = first.epoch - self._asked
        self.current, self._loaded, self._asked = first, None, None
        return first

    def begin_uncounted(self) -> Step:
        """The first step of a loop that someone else runs."""
        first = self.begin()
        self.current, self._counted = first.next_epoch(), False
        return first
