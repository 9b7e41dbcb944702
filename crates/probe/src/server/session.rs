//! What the server keeps of one caller's run. It ends with the control connection.

use std::collections::{BTreeMap, HashMap};
use std::net::TcpStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::datagrams::Flow;
use crate::auth::unguessable;
use crate::limits::*;
use crate::net;
use crate::wire::{Arrivals, Notes};

pub struct Session {
    pub id: u64,
    pub trusted: bool,
    pub watched: bool,
    /// How long the caller said that it would send.
    pub time: Duration,
    expires: Instant,
    closed: AtomicBool,
    connections: AtomicUsize,
    pub notes: Mutex<Notes>,
    pub flows: Mutex<BTreeMap<u16, Flow>>,
    /// Connections from neighbouring ranks, until this one takes them.
    pub neighbours: Mutex<Vec<TcpStream>>,
}

/// No update of these values can be left half done, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn is_over(&self) -> bool {
        self.closed.load(Relaxed) || Instant::now() >= self.expires
    }

    pub fn arrivals(&self) -> BTreeMap<u16, Arrivals> {
        lock(&self.flows).iter().map(|(&id, flow)| (id, flow.arrivals)).collect()
    }

    /// One caller gets no more than half of the server's connections.
    pub fn with_connection(&self, serve: impl FnOnce() -> Result<()>) -> Result<()> {
        let has_room = self.connections.fetch_add(1, SeqCst) < MOST_CONNECTIONS / 2;
        let result = if has_room { serve() } else { Ok(()) };
        self.connections.fetch_sub(1, SeqCst);
        result
    }

    /// Connections write their notes as they end, so this gives them a moment, then ends them.
    pub fn wind_down(&self) {
        let wait = |time| {
            let over = net::after(time);
            while self.connections.load(SeqCst) > 0 && !over() {
                std::thread::sleep(Duration::from_millis(2));
            }
        };
        wait(Duration::from_millis(1500));
        self.closed.store(true, Relaxed);
        wait(Duration::from_secs(2));
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<HashMap<u64, Arc<Session>>>);

impl Sessions {
    pub fn open(&self, time: Duration, trusted: bool, watch: bool) -> Result<Arc<Session>> {
        ensure!(time <= LONGEST_RUN, "a run may last {} s at most", LONGEST_RUN.as_secs());
        let mut sessions = lock(&self.0);
        let most = if trusted { MOST_SESSIONS } else { MOST_UNTRUSTED_SESSIONS };
        ensure!(sessions.len() < most, "it is busy with {} other runs", sessions.len());
        let watches = sessions.values().filter(|session| session.watched).count();
        let session = Arc::new(Session {
            id: unguessable()?,
            trusted,
            watched: watch && trusted && watches < MOST_WATCHES,
            time,
            expires: Instant::now() + time + SESSION_SLACK,
            closed: AtomicBool::new(false),
            connections: AtomicUsize::new(0),
            notes: Mutex::default(),
            flows: Mutex::default(),
            neighbours: Mutex::default(),
        });
        sessions.insert(session.id, session.clone());
        Ok(session)
    }

    pub fn find(&self, id: u64) -> Option<Arc<Session>> {
        lock(&self.0).get(&id).cloned()
    }

    pub fn close(&self, session: &Session) {
        session.closed.store(true, Relaxed);
        lock(&self.0).remove(&session.id);
    }
}
