//! `dropsleuth probe serve`.

use std::time::Duration;

use anyhow::Result;
use dropsleuth_probe::server::{Server, ServerOptions};

use super::run::{WatchArgs, allow_many_sockets, load_key, resolve};
use crate::interrupt;
use crate::output::{self, Status};
use crate::token::TokenArgs;
use crate::window::{Window, WindowArgs, parse_duration};

/// Answer probes, on one TCP and UDP port
#[derive(clap::Args)]
#[command(
    after_help = "Only callers with the token in DROPSLEUTH_TOKEN get this host's findings, \
    or can run mesh and halo.\n\n\
    Examples:\n  sudo -E dropsleuth probe serve --listen 10.0.0.2:7007"
)]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR:PORT")]
    listen: String,

    /// Stop after this long, and not only on Ctrl-C
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    token: TokenArgs,

    #[command(flatten)]
    watch: WatchArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let options = ServerOptions { key: load_key(&args.token)?, watch: args.watch.options()? };
    let offer = match options.key {
        Some(_) => "with a token",
        None => "without a token: no findings of this host, no mesh and no halo",
    };
    allow_many_sockets();
    interrupt::catch();
    let server = Server::start(resolve(&args.listen)?, options)?;
    output::note(&format!("Listening on {} (TCP and UDP), {offer}.", server.address()));
    let window = Window { label: None, default: None, json: false };
    WindowArgs { duration: args.duration, command: Vec::new() }.run(window, |timeout| {
        std::thread::sleep(timeout);
        Ok(true)
    })?;
    Ok(Status::Done)
}
