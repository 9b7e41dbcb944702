//! Loss beyond what is watched, which shows only in what TCP sends again.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use dropsleuth_core::report::Cause;
use dropsleuth_lab::{needs_root, wait_until};

use crate::networks::{Routed, wait_for_resends};
use crate::{diagnose, loss};

fn cut(network: &Routed) {
    let drop_all = "table ip t { chain c { type filter hook forward priority 0; policy drop; }; }";
    network.all()[1].nft(drop_all).unwrap();
}

#[test]
fn resent_syns_name_the_peer_unless_a_watched_drop_explains_them() {
    needs_root!();
    let network = Routed::new();
    let ([client, ..], service) = (network.all(), network.service());
    cut(&network);
    let connect = || {
        let attempt =
            || client.enter(|| Ok(TcpStream::connect_timeout(&service, Duration::from_secs(2))?));
        std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(attempt))));
    };
    let report = diagnose(&[client], connect);
    assert_eq!(loss(&report, Cause::PATH_LOSS).place.to, Some(service.to_string()));
    loss(&diagnose(&network.all(), connect), Cause::FIREWALL_DROP);
}

#[test]
fn a_clients_unanswered_data_is_loss_but_not_its_fin_nor_a_servers_last_words() {
    needs_root!();
    let network = Routed::new();
    let [client, _, server] = network.all();
    let mut connections = [(); 3].map(|()| network.connect());
    let [(asking, _), (closing, _), (_, answering)] = &mut connections;
    cut(&network);
    let report = diagnose(&[client, server], || {
        closing.shutdown(Shutdown::Write).unwrap();
        answering.write_all(b"to a client that has gone").unwrap();
        [client, server].into_iter().for_each(|netns| wait_for_resends(netns, 3));
    });
    assert!(!report.has_loss(), "{:#?}", report.findings);

    let report = diagnose(&[client], || {
        asking.write_all(b"a request").unwrap();
        let is_stalled = || {
            let listing = client.run("ss -tin state established")?;
            Ok(listing.contains("backoff:") && !listing.contains("backoff:1 "))
        };
        wait_until("the request has timed out twice", is_stalled).unwrap();
    });
    assert_eq!(loss(&report, Cause::PATH_LOSS).place.to, Some(network.service().to_string()));
}
