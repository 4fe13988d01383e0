"""A worker extension that lets tests look inside a running server, or break it."""


class Inspection:
    def num_requests(self):
        return len(self.model_runner.requests)

    def fail_next_step(self):
        def fail(*results):
            raise RuntimeError("[METAL] Command buffer execution failed")

        self.model_runner.loaded.pool.storage.submit = fail
