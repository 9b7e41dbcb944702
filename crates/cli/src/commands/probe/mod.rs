//! `dropsleuth probe`.

mod combine;
mod group;
mod histogram;
mod matrix;
mod measurement;
mod pair;
mod ranks;
mod run;
mod serve;

use anyhow::Result;
pub use run::{load_key, resolve};

use crate::output::Status;

/// Provoke rare loss with test traffic, measure its cost, and find where it happens
#[derive(clap::Args)]
#[command(
    after_help = "Give both hosts the same DROPSLEUTH_TOKEN, and their findings come together.\n\n\
    Examples:\n  \
    sudo -E dropsleuth probe serve --listen 10.0.0.2:7007\n  \
    sudo -E dropsleuth probe rr 10.0.0.2:7007"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Serve(serve::Args),
    /// TCP request and response: count the stalls, and tie them to drops
    #[command(
        after_help = "Examples:\n  dropsleuth probe rr 10.0.0.2:7007 --streams 16 --duration 1m"
    )]
    Rr(pair::TransactionArgs),
    /// Connect, request and response: the same for new connections
    #[command(after_help = "Examples:\n  dropsleuth probe crr 10.0.0.2:7007 --rate 5000")]
    Crr(pair::TransactionArgs),
    Udp(pair::UdpArgs),
    Bulk(pair::BulkArgs),
    Mesh(group::MeshArgs),
    Halo(group::HaloArgs),
    Combine(combine::Args),
}

pub fn run(args: Args) -> Result<Status> {
    match args.action {
        Action::Serve(args) => serve::run(args),
        Action::Rr(args) => pair::transactions(args, false),
        Action::Crr(args) => pair::transactions(args, true),
        Action::Udp(args) => pair::udp(args),
        Action::Bulk(args) => pair::bulk(args),
        Action::Mesh(args) => group::mesh(args),
        Action::Halo(args) => group::halo(args),
        Action::Combine(args) => combine::run(args),
    }
}
