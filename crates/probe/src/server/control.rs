//! The server's side of the control connection.

use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use dropsleuth_linux::socket;

use super::session::{Session, lock};
use super::{Shared, datagrams, halo, mesh};
use crate::auth::{Claim, unguessable};
use crate::net::{self, GiveUp};
use crate::wire::{LARGEST_REQUEST, Reply, Request, Transport, Trust};
use crate::witness::{Traffic, Witness};

const LARGEST_OPEN: usize = 1024;
const TIME_TO_REPLY: Duration = Duration::from_secs(30);

pub(super) fn serve(shared: &Shared, stream: &TcpStream, too_slow: GiveUp) -> Result<()> {
    let challenge = unguessable()?;
    reply(stream, &Reply::Challenge(challenge))?;
    let Request::Open { proof, millis, watch } =
        net::receive_frame(stream, LARGEST_OPEN, too_slow)?
    else {
        bail!("no session is open");
    };
    let trust = match (&shared.options.key, proof) {
        (None, _) => Trust::ServerHasNoToken,
        (_, None) => Trust::CallerHasNoToken,
        (Some(key), Some(proof)) if key.accepts(Claim::Caller { challenge }, &proof) => {
            Trust::Trusted
        }
        _ => Trust::WrongToken,
    };
    let time = Duration::from_millis(millis);
    match shared.sessions.open(time, trust == Trust::Trusted, watch.is_some()) {
        Ok(session) => {
            let result = converse(shared, &session, stream, trust, watch);
            shared.sessions.close(&session);
            result
        }
        Err(why) => reply(stream, &Reply::Refused(why.to_string())),
    }
}

fn converse(
    shared: &Shared,
    session: &Session,
    stream: &TcpStream,
    trust: Trust,
    watch: Option<Transport>,
) -> Result<()> {
    let witness = watch.filter(|_| session.trusted).map(|transport| match session.watched {
        true => Witness::start(
            &shared.options.watch,
            Traffic { transport, port: shared.address.port() },
        ),
        false => Err(anyhow!("it is watching for several other runs")),
    });
    let socket_drops = || socket::drops(&shared.udp).unwrap_or(0);
    let drops_before = socket_drops();
    reply(stream, &Reply::Opened { session: session.id, trust })?;
    let over = || session.is_over() || shared.stopped.load(Relaxed);
    while !over() {
        match net::receive_frame(stream, LARGEST_REQUEST, &over)? {
            Request::Open { .. } => bail!("the session is open already"),
            Request::Count => {
                datagrams::catch_up(shared);
                reply(stream, &Reply::Counted(session.arrivals()))?;
            }
            Request::Mesh(_) | Request::Halo(_) if !session.trusted => {
                return reply(stream, &Reply::Refused("that needs its token".to_owned()));
            }
            Request::Mesh(order) => carry_out(stream, &over, |stop| {
                mesh::run(shared, session.time, &order, stop).map(Reply::Meshed)
            })?,
            Request::Halo(order) => carry_out(stream, &over, |stop| {
                halo::run(shared, session, &order, stop).map(Reply::Ranked)
            })?,
            Request::Stop => {}
            Request::Finish => {
                session.wind_down();
                datagrams::catch_up(shared);
                let mut notes = std::mem::take(&mut *lock(&session.notes));
                notes.flows = session.arrivals();
                notes.socket_drops = socket_drops().wrapping_sub(drops_before);
                match witness.map(|witness| witness?.finish()).transpose() {
                    Ok(testimony) => notes.testimony = testimony,
                    Err(why) => notes.unwatched = Some(format!("{why:#}")),
                }
                return reply(stream, &Reply::Finished(Box::new(notes)));
            }
        }
    }
    Ok(())
}

/// Works on an order until it is done, or the caller speaks or goes away.
fn carry_out(
    stream: &TcpStream,
    over: GiveUp,
    work: impl FnOnce(GiveUp) -> Result<Reply> + Send,
) -> Result<()> {
    let stopped = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        let worker =
            std::thread::Builder::new().spawn_scoped(scope, || work(&|| stopped.load(Relaxed)))?;
        while !worker.is_finished() && !over() && !net::has_spoken(stream) {}
        stopped.store(true, Relaxed);
        worker.join().unwrap_or_else(|_| Err(anyhow!("it broke off")))
    });
    reply(stream, &outcome.unwrap_or_else(|why| Reply::Refused(format!("{why:#}"))))
}

fn reply(stream: &TcpStream, reply: &Reply) -> Result<()> {
    Ok(net::send_frame(stream, reply, &net::after(TIME_TO_REPLY))?)
}
