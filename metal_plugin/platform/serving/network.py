"""Tells the user who can reach the server."""

from argparse import Namespace

from vllm import envs

from metal_plugin.log import logger
from metal_plugin.network import is_loopback


def report_host(args: Namespace) -> None:
    """Log that the server is local only, or warn if it is open to the network with no API key."""
    if args.uds or args.headless:
        return
    if is_loopback(args.host):
        logger.info(
            "Only this machine can connect (--host %s). To serve others, pass "
            "--host 0.0.0.0 --api-key KEY.",
            args.host,
        )
    elif not any(args.api_key or [envs.VLLM_API_KEY]):
        logger.warning(
            "--host %r is open to the network with no API key, so anyone who can reach it can "
            "use the model. Pass --api-key KEY, or leave --host out.",
            args.host,
        )
