//! The control: busy, ordinary traffic that loses nothing, with ARP and IPv6 autoconfiguration.
//!
//! client - switch (a bridge, also to a bystander) - router - server

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rustix::net::sockopt;

use super::{Flows, tcp};
use crate::flow::{Flow, SERVICE, receiver};
use crate::site::{Site, route_via};
use crate::wait::{PATIENCE, unless_stopped};
use crate::{Family, Link, Netns, Port, traffic, wait_until};

/// Cuts the work short on a slow machine.
const LONGEST: Duration = Duration::from_secs(3);
const BLOCK: usize = 64 << 10;
const BLOCKS: u64 = 8192;
const CONNECTIONS: u64 = 600;
const DATAGRAMS: u64 = 2000;
const LAN: u8 = 1;
const WAN: u8 = 2;

pub fn build(site: &mut Site) -> Flows {
    for role in ["client", "switch", "router", "server"] {
        let netns = site.adopt(role, Netns::with_autoconf(role)?);
        netns.sysctl("net.ipv6.conf.default.router_solicitation_delay", 0)?;
    }
    let switch = site.netns("switch")?;
    site.netns("router")?.forward()?;
    switch.ip("link add br0 up type bridge")?;
    let mut plug_in = |role, host| -> Result<Port> {
        let port = site.port("switch", role, LAN, 100 + host)?;
        let link = Link::bare(port, site.port(role, "lan", LAN, host)?)?;
        switch.ip(&format!("link set dev {} master br0", link.near.device))?;
        Ok(link.far)
    };
    let (client, gateway) = (plug_in("client", 1)?, plug_in("router", 2)?);
    let bystander = plug_in("bystander", 3)?;
    let wan = Link::bare(site.port("router", "wan", WAN, 1)?, site.port("server", "wan", WAN, 2)?)?;

    let mut flows = Vec::new();
    for family in [Family::V4, Family::V6] {
        let [client, gateway, exit, server] =
            [&client, &gateway, &wan.near, &wan.far].map(|port| port.in_family(family));
        for port in [&client, &gateway, &exit, &server] {
            port.configure(&[])?;
        }
        route_via(&client, &server, &gateway)?;
        route_via(&server, &client, &exit)?;
        flows.push(over_tcp(&client, &server, SERVICE, bulk)?);
        flows.push(over_tcp(&client, &server, SERVICE + 1, short_connections)?);
        flows.push(paced_udp(&client, &server)?);
    }
    // A router cannot look for a neighbour before it has a link-local address.
    wait_until("autoconfiguration is done", || {
        let ready = gateway.netns.run("ip -6 -o address show scope link -tentative")?;
        Ok(ready.lines().count() == 2)
    })?;
    flows.push(newcomer(bystander));
    Ok(flows)
}

/// A host that starts IPv6 while the others are at work, and announces itself to them all.
fn newcomer(port: Port) -> Flow {
    let send = Box::new(move || {
        let settings = format!("net.ipv6.conf.{}", port.device);
        for (key, value) in [("addr_gen_mode", 0), ("router_solicitations", 3), ("disable_ipv6", 0)]
        {
            port.netns.sysctl(&format!("{settings}.{key}"), value)?;
        }
        wait_until("a new host has its address", || {
            Ok(!port.netns.run("ip -6 address show scope link -tentative")?.is_empty())
        })?;
        Ok(0)
    });
    Flow { expected: None, send, receive: Box::new(|| Ok(0)) }
}

/// Runs in the client's namespace, and returns the messages sent and the messages received.
type Exchange = fn(&TcpListener, SocketAddr) -> Result<(u64, u64)>;

fn over_tcp(client: &Port, server: &Port, port: u16, exchange: Exchange) -> Result<Flow> {
    let (client, to) = (client.netns.clone(), server.at(port));
    let listener = tcp::listen(&server.netns, to)?;
    sockopt::set_socket_timeout(&listener, sockopt::Timeout::Recv, Some(PATIENCE))?;
    let received = Arc::new(AtomicU64::new(0));
    let tally = received.clone();
    let send = Box::new(move || {
        let (sent, received) = client.enter(|| exchange(&listener, to))?;
        tally.store(received, Ordering::Relaxed);
        Ok(sent)
    });
    Ok(Flow {
        expected: None,
        send,
        receive: Box::new(move || Ok(received.load(Ordering::Relaxed))),
    })
}

fn connect(listener: &TcpListener, to: SocketAddr) -> Result<(TcpStream, TcpStream)> {
    unless_stopped()?;
    let client = TcpStream::connect_timeout(&to, PATIENCE)?;
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    Ok((client, listener.accept()?.0))
}

fn bulk(listener: &TcpListener, to: SocketAddr) -> Result<(u64, u64)> {
    let (mut client, server) = connect(listener, to)?;
    let reader = std::thread::spawn(move || {
        io::copy(&mut io::BufReader::with_capacity(BLOCK, server), &mut io::sink())
    });
    let (start, block, mut sent) = (Instant::now(), vec![0x5a; BLOCK], 0);
    while sent < BLOCKS && start.elapsed() < LONGEST {
        client.write_all(&block)?;
        sent += 1;
    }
    client.shutdown(Shutdown::Write)?;
    let bytes = reader.join().map_err(|_| anyhow!("the bulk receiver failed"))??;
    Ok((sent, bytes / BLOCK as u64))
}

/// Request and answer, ended in each of the ways that applications end them.
fn short_connections(listener: &TcpListener, to: SocketAddr) -> Result<(u64, u64)> {
    let (start, mut sent, mut received) = (Instant::now(), 0, 0);
    while sent < CONNECTIONS && start.elapsed() < LONGEST {
        let (mut client, mut server) = connect(listener, to)?;
        client.write_all(b"?")?;
        sent += 1;
        received += server.read(&mut [0])? as u64;
        server.write_all(b"!")?;
        ensure!(client.peek(&mut [0])? == 1, "a server did not answer");
        let ending = sent % 4;
        // Closing with the answer unread sends a reset.
        if ending != 0 {
            client.read_exact(&mut [0])?;
        }
        match ending {
            1 => sockopt::set_socket_linger(&client, Some(Duration::ZERO))?,
            2 => drop(server),
            _ => {}
        }
        drop(client);
    }
    Ok((sent, received))
}

fn paced_udp(client: &Port, server: &Port) -> Result<Flow> {
    let (from, to) = (client.netns.clone(), server.at(SERVICE));
    let socket = traffic::udp_sender(&from, to)?;
    let listener = traffic::listen_udp(&server.netns, server.at(SERVICE + 1))?;
    let greeting = server.at(SERVICE + 1);
    let send = Box::new(move || {
        // Only a few datagrams can wait for a neighbour's answer, so see one through first.
        socket.send_to(&[0], greeting)?;
        wait_until("the first datagram arrives", || Ok(traffic::drain(&listener)? > 0))?;
        traffic::send_udp_with(&from, &socket, to, DATAGRAMS, 1200).map(|()| DATAGRAMS)
    });
    Ok(Flow { expected: None, send, receive: receiver(server)? })
}
