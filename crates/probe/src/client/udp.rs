//! `udp`: one-way loss, counted by the receiver.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Session, rate_ruled_out};
use crate::net::{self, GiveUp};
use crate::wire::{Arrivals, Datagram, Notes, Reply, Request};

const QUIET_TIME: Duration = Duration::from_millis(200);
const MOST_QUIET_TIMES: usize = 15;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// Source ports.
    pub streams: u16,
    /// Of the UDP payload.
    pub size: u16,
    /// Datagrams a second over all streams.
    pub rate: u32,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Datagrams {
    pub streams: u16,
    pub seconds: f64,
    pub size: u16,
    pub asked_per_second: u32,
    pub per_second: f64,
    pub sent: u64,
    pub received: u64,
    pub lost: u64,
    pub duplicates: u64,
    pub reordered: u64,
    /// Of `lost`, those that arrived and were dropped at the probe server's own socket.
    pub dropped_by_server: u64,
    pub lost_by_stream: Vec<u64>,
    pub loss_rate_ruled_out: Option<f64>,
}

/// Whether the datagram counts as sent: one that this host's firewall or queue drops does.
pub(crate) fn send(
    socket: &UdpSocket,
    to: SocketAddr,
    datagram: Datagram,
    bytes: &mut [u8],
) -> io::Result<bool> {
    bytes[..Datagram::LENGTH].copy_from_slice(&datagram.encode());
    match socket.send_to(bytes, to) {
        Ok(_) => Ok(true),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::PERM | Errno::NOBUFS) => Ok(true),
            Some(Errno::AGAIN | Errno::INTR) => Ok(false),
            _ => Err(error),
        },
    }
}

pub fn run(session: Session, options: Options, stop: GiveUp) -> Result<(Datagrams, Notes)> {
    let sockets = (0..options.streams).map(|_| net::udp_socket(None, session.address));
    let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
    let mut bytes = vec![0; usize::from(options.size).max(Datagram::LENGTH)];
    let mut sent = vec![0; sockets.len()];
    let mut pacer = net::Pacer::new(options.rate.into());
    let (start, end) = (pacer.due, pacer.due + session.time);
    for flow in (0..options.streams).cycle() {
        if pacer.due >= end || !pacer.wait(stop) {
            break;
        }
        let index = usize::from(flow);
        let datagram = Datagram { session: session.id, flow, sequence: sent[index] };
        let left = send(&sockets[index], session.address, datagram, &mut bytes);
        sent[index] +=
            u64::from(left.with_context(|| format!("cannot send to {}", session.address))?);
    }
    let seconds = (pacer.due.min(end) - start).as_secs_f64();
    let total = sent.iter().sum();
    wait_for_stragglers(&session, total);
    let notes = session.finish()?;

    let sum =
        |field: fn(&Arrivals) -> u64| notes.flows.values().map(field).fold(0, u64::saturating_add);
    let received = |flow| notes.flows.get(&flow).map_or(0, |arrivals| arrivals.received);
    let lost_by_stream: Vec<_> =
        (0..).zip(&sent).map(|(flow, sent)| sent.saturating_sub(received(flow))).collect();
    let lost = lost_by_stream.iter().sum();
    let result = Datagrams {
        streams: options.streams,
        seconds,
        size: bytes.len() as u16,
        asked_per_second: options.rate,
        per_second: total as f64 / seconds,
        sent: total,
        received: total - lost,
        lost,
        duplicates: sum(|arrivals| arrivals.duplicates),
        reordered: sum(|arrivals| arrivals.reordered),
        dropped_by_server: lost.min(notes.socket_drops.into()),
        lost_by_stream,
        loss_rate_ruled_out: rate_ruled_out(total).filter(|_| lost == 0),
    };
    Ok((result, notes))
}

/// What sits in a long queue is late, not lost: waits for as long as datagrams keep coming.
fn wait_for_stragglers(session: &Session, sent: u64) {
    let mut before = None;
    for _ in 0..MOST_QUIET_TIMES {
        session.let_arrive(QUIET_TIME);
        let Ok(Reply::Counted(flows)) = session.ask(&Request::Count) else { return };
        let received = flows.values().map(|flow| flow.received).fold(0, u64::saturating_add);
        if received >= sent || before.replace(received) == Some(received) {
            return;
        }
    }
}
