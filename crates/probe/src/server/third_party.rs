//! Nothing is sent to another server before it has proved that it takes part.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use dropsleuth_linux::socket::TcpInfo;

use super::Shared;
use crate::auth::{Claim, Proof, unguessable};
use crate::net::{self, GiveUp};
use crate::resends::info;
use crate::wire::{Opening, Purpose, Target, Unconfirmed};

const TIME_TO_CONFIRM: Duration = Duration::from_secs(5);
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

pub(super) struct Confirmed {
    pub target: Target,
    /// Our own address on the way there.
    pub from: Option<IpAddr>,
    pub path: TcpInfo,
}

impl Confirmed {
    pub fn opening(&self, purpose: Purpose) -> [u8; Opening::LENGTH] {
        Opening { session: self.target.session, purpose }.encode()
    }
}

pub(super) fn confirm(
    shared: &Shared,
    target: Target,
    stop: GiveUp,
) -> Result<Confirmed, Unconfirmed> {
    let too_late = net::after(TIME_TO_CONFIRM);
    loop {
        match challenge(shared, target) {
            Ok(confirmed) => return Ok(confirmed),
            Err(error) if error.kind() != ErrorKind::TimedOut => {
                return Err(Unconfirmed::Failed(error.to_string()));
            }
            Err(_) if too_late() || stop() => return Err(Unconfirmed::Silent),
            Err(_) => {}
        }
    }
}

fn challenge(shared: &Shared, target: Target) -> io::Result<Confirmed> {
    // Traffic leaves from the address that the other peers know this one by.
    let (own, theirs) = (shared.address.ip(), target.address.ip());
    let from = (own.is_ipv6() == theirs.is_ipv6() && own.is_loopback() == theirs.is_loopback())
        .then_some(own);
    let stream = net::dial(from, target.address)?;
    let confirmed = Confirmed { target, from, path: info(&stream) };
    let challenge = unguessable().map_err(io::Error::other)?;
    let (mut proof, too_slow) = (Proof::default(), net::after(TIME_TO_ANSWER));
    net::send(&stream, &confirmed.opening(Purpose::Confirm { challenge }), &too_slow)?;
    net::receive(&stream, &mut proof, &too_slow)?;
    let claim = Claim::TakesPart { session: target.session, challenge };
    match shared.options.key.as_ref().is_some_and(|key| key.accepts(claim, &proof)) {
        true => Ok(confirmed),
        false => Err(io::Error::other("it did not confirm that it takes part")),
    }
}
