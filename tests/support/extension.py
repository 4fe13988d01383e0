"""A worker extension that lets tests look inside a running server, or break it."""


class Inspection:
    def num_requests(self):
        return len(self.model_runner.requests)

    def fail_next_step(self):
        def fail(*results):
            raise RuntimeError("[METAL] Command buffer execution failed")

        self.model_runner.loaded.pool.storage.submit = fail

    def break_the_input_thread(self):
        """Make the engine's next request fail to decode, outside any of vLLM's handlers."""
        from vllm.v1.serial_utils import MsgpackDecoder

        MsgpackDecoder.decode = None
