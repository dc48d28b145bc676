"""`bonnie setup`: tells a platform about the bot, or prints what to tell it."""

import json
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import click

from bonnie import settings
from bonnie.cli.project import load_agents
from bonnie.cli.terminal import echo
from bonnie.errors import ConfigError
from bonnie.platforms import web
from bonnie.platforms.discord import events as discord_interactions
from bonnie.platforms.payload import Payload
from bonnie.platforms.telegram.api import UPDATES
from bonnie.runner.state.admission import CONTROLS
from bonnie.values import Json, drop_empty
from bonnie.views.chat import Channel

ChannelType = TypeVar("ChannelType", bound=Channel)

# View channels, send messages, attach files, and send messages in threads.
DISCORD_PERMISSIONS = 1 << 10 | 1 << 11 | 1 << 15 | 1 << 38
STAND_IN = "https://your.host"

url_option = click.option("--url", default="", help="The server's public address, with any prefix.")


@click.group()
def setup() -> None:
    """Set a chat channel up. The channel in this folder's app.py is used, if there is one."""


def _channel(default: ChannelType) -> ChannelType:
    """The project's own channel, or the default while it lacks the credentials to load."""
    if Path("app.py").is_file():
        try:
            mounted = [agent._mount_context.channels.get(default.name) for agent in load_agents()]
            return next((each for each in mounted if isinstance(each, type(default))), default)
        except ConfigError as error:
            echo(f"app.py does not load yet, so the channel's defaults are used. {error}", err=True)
    return default


def _endpoint(url: str, channel: Channel) -> str:
    if not url:
        echo(f"Put the server's address in place of {STAND_IN}, or give --url.", err=True)
    address = web.base_url(url.strip() or STAND_IN, "--url")
    return address.removesuffix(channel.path) + channel.path


@setup.command()
@url_option
@click.option("--name", default="Bonnie", show_default=True, help="The bot's name.")
@click.option("--socket-mode", is_flag=True, help="For Slack(socket_mode=True), which needs no URL.")
def slack(url: str, name: str, socket_mode: bool) -> None:
    """Print the app's manifest."""
    from bonnie.platforms.slack.api import GROUPS_SCOPE, SCOPES
    from bonnie.views.slack import Slack

    channel = _channel(Slack())
    socket_mode = socket_mode or channel.socket_mode
    endpoint = "" if socket_mode else _endpoint(url, channel)
    command = {"command": "/cancel", "description": "Stop the agent", "usage_hint": "[link to the thread]"}
    events = ["app_mention", "message.channels", "message.groups", "message.im", "message.mpim"]
    manifest = {
        "display_information": {"name": name},
        "features": {
            "bot_user": {"display_name": name, "always_online": True},
            "app_home": {"messages_tab_enabled": True, "messages_tab_read_only_enabled": False},
            "slash_commands": [command | drop_empty(url=endpoint and f"{endpoint}/cancel")],
        },
        "oauth_config": {"scopes": {"bot": [*SCOPES, GROUPS_SCOPE]}},
        "settings": {
            "event_subscriptions": drop_empty(request_url=endpoint, bot_events=events),
            "interactivity": drop_empty(is_enabled=True, request_url=endpoint and f"{endpoint}/interactive"),
            "socket_mode_enabled": socket_mode,
        },
    }
    click.echo(json.dumps(manifest, indent=2))
    echo('Paste this at https://api.slack.com/apps, under "Create New App", "From a manifest".', err=True)
    echo('Then switch on "Delayed Events" under "Event Subscriptions": a manifest cannot.', err=True)


@setup.command()
@url_option
@click.option("--guild", type=int, help="Register in this server alone, and not everywhere.")
def discord(url: str, guild: int | None) -> None:
    """Register the two commands, leaving others alone. With --url, set the interactions endpoint too."""
    from bonnie.views.discord import Discord

    channel = _prepared(Discord())
    app_id = Payload(channel.client.get("/applications/@me"))["id"].id
    path = f"/applications/{app_id}{f'/guilds/{guild}' if guild else ''}/commands"
    for command in discord_interactions.commands(channel.command, channel.cancel_command):
        channel.client.post(path, json=command)  # a PUT would remove the app's other commands
        echo(f"Registered /{command['name']}.")
    query = urlencode(
        {"client_id": app_id, "scope": "bot applications.commands", "permissions": DISCORD_PERMISSIONS}
    )
    echo(f"Add the bot to a server: https://discord.com/oauth2/authorize?{query}")
    if url:
        endpoint = _endpoint(url, channel)
        echo("Discord now tries the endpoint, so the server must be running.", err=True)
        channel.client.patch("/applications/@me", json={"interactions_endpoint_url": endpoint})
        echo(f"The interactions endpoint is {endpoint}.")


@setup.command()
@url_option
@click.option("--polling", is_flag=True, help="For Telegram(polling=True): remove the webhook.")
def telegram(url: str, polling: bool) -> None:
    """Set the webhook and the commands."""
    from bonnie.views.telegram import Telegram

    channel = _prepared(Telegram(polling=polling))
    polling = polling or channel.polling
    if polling == bool(url):
        raise click.UsageError(
            "Polling needs no --url." if polling else "Give --url https://…, or --polling."
        )
    if polling:
        channel.client.call("deleteWebhook")
        echo("The webhook is removed, so that Bonnie can poll.")
    else:
        endpoint = _endpoint(url, channel)
        channel.client.call("setWebhook", url=endpoint, secret_token=channel.secret, allowed_updates=UPDATES)
        echo(f"The webhook is {endpoint}.")
    own = {channel.command: "talk to the agent"} | CONTROLS
    commands: list[Any] = [
        {"command": name, "description": effect.capitalize()} for name, effect in own.items()
    ]
    others = [
        each.value
        for each in Payload(channel.client.call("getMyCommands")).items
        if each["command"].text not in own
    ]
    channel.client.call("setMyCommands", commands=commands + others)
    echo(f"The commands are set: {' '.join(f'/{name}' for name in own)}")


@setup.command()
@url_option
@click.option("--name", default="my-bonnie", help="The App's name, if app.py does not give it.")
@click.option("--org", default="", help="The organisation that will own the App, and can then install it.")
def github(url: str, name: str, org: str) -> None:
    """Print the App's settings, and a link that fills them in."""
    from bonnie.views.github import GitHub

    channel = _channel(GitHub(bot_name=name))
    endpoint = _endpoint(url, channel)
    permissions: Json = {"issues": "write", "pull_requests": "write"} | drop_empty(
        checks="check_suite" in channel.events and "read"
    )
    api_url = settings.setting(channel.api_url, channel.api_url_variable, channel.default_api_url)
    site = (
        web.base_url(api_url, channel.api_url_variable).removesuffix("/api/v3").replace("://api.", "://", 1)
    )
    owner = org.strip() and f"/organizations/{quote(org.strip().removeprefix('@'), safe='')}"
    if not owner:
        echo("Only you can install this App. For an organisation's repositories, give --org.", err=True)
    form = {"name": channel.bot_name, "url": endpoint.removesuffix(channel.path), "public": "false"}
    form |= {"webhook_active": "true", "webhook_url": endpoint}
    query = urlencode(form | permissions | {"events[]": channel.events}, doseq=True)
    echo(
        f"Name            {channel.bot_name}\n"
        f"Webhook URL     {endpoint}\n"
        "Webhook secret  a long random string, which is also GITHUB_WEBHOOK_SECRET\n"
        f"Permissions     {', '.join(f'{scope}: {level}' for scope, level in permissions.items())}\n"
        f"Events          {', '.join(channel.events)}\n\n"
        f"This link fills in all but the secret:\n{site}{owner}/settings/apps/new?{query}\n\n"
        "Then set GITHUB_APP_ID, generate a key for GITHUB_APP_PRIVATE_KEY, and install the App.\n"
        "For approvers such as github-team:org/slug, also give it the organisation's Members: read."
    )


def _prepared(default: ChannelType) -> ChannelType:
    channel = _channel(default)
    channel.prepare()
    return channel
