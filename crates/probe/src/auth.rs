//! Proof that one holds the token, without sending it.

use std::fmt;

use hmac::{Hmac, Mac};
use sha2::Sha256;

pub(crate) type Proof = [u8; 32];

/// The shared secret.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

/// A proof for one purpose is worthless for another.
#[derive(Clone, Copy)]
pub(crate) enum Claim {
    Caller { challenge: u64 },
    TakesPart { session: u64, challenge: u64 },
}

impl Key {
    pub fn new(token: &str) -> Self {
        Self(Hmac::new_from_slice(token.as_bytes()).expect("HMAC takes keys of any length"))
    }

    pub(crate) fn prove(&self, claim: Claim) -> Proof {
        self.digest(claim).finalize().into_bytes().into()
    }

    pub(crate) fn accepts(&self, claim: Claim, proof: &Proof) -> bool {
        self.digest(claim).verify_slice(proof).is_ok()
    }

    fn digest(&self, claim: Claim) -> Hmac<Sha256> {
        let words = match claim {
            Claim::Caller { challenge } => [1, 0, challenge],
            Claim::TakesPart { session, challenge } => [2, session, challenge],
        };
        let digest = self.0.clone().chain_update("dropsleuth probe");
        digest.chain_update(words.map(u64::to_be_bytes).as_flattened())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}

pub(crate) fn unguessable() -> anyhow::Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("cannot get random numbers: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_key_and_one_claim() {
        let (key, claim) = (Key::new("right"), Claim::Caller { challenge: 7 });
        let proof = key.prove(claim);
        assert!(key.accepts(claim, &proof));
        assert!(!Key::new("wrong").accepts(claim, &proof));
        assert!(!key.accepts(Claim::Caller { challenge: 8 }, &proof));
        assert!(!key.accepts(Claim::TakesPart { session: 0, challenge: 7 }, &proof));
    }
}
