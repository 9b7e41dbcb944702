//! The sending end of a bulk stream, in the client or in the server.

use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use crate::net::{self, GiveUp};
use crate::resends::info;
use crate::wire::{Opening, Poured};

const BLOCK: usize = 256 << 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// How long what is still queued at the end may take to arrive.
pub const DRAIN_TIME: Duration = Duration::from_secs(1);

/// A `bits_per_second` of zero is as fast as the path allows.
pub fn pour(stream: &TcpStream, time: Duration, bits_per_second: u64, stop: GiveUp) -> Poured {
    let length = match bits_per_second {
        0 => BLOCK,
        rate => (rate / 8 / 100).clamp(1024, BLOCK as u64) as usize,
    };
    // Random, so that a compressing link gains nothing.
    let mut block = vec![0; length];
    fastrand::fill(&mut block);
    let _ = stream.set_nodelay(false);
    let start = Instant::now();
    let over = || start.elapsed() >= time || stop();
    let (mut written, mut next_sample) = (0, start);
    let (mut samples, mut window_sum, mut largest_window) = (0, 0, 0);
    while !over() && net::send_with(stream, &block, SendFlags::empty(), &over).is_ok() {
        written += length as u64;
        if Instant::now() >= next_sample {
            let info = info(stream);
            let window = u64::from(info.congestion_window) * u64::from(info.mss);
            (samples, window_sum) = (samples + 1, window_sum + window);
            largest_window = largest_window.max(window);
            next_sample = Instant::now() + SAMPLE_INTERVAL;
        }
        if bits_per_second > 0 {
            let due = Duration::from_secs_f64(written as f64 * 8.0 / bits_per_second as f64);
            net::sleep_until(start + due.min(time), &over);
        }
    }
    let (at_end, seconds) = (info(stream), start.elapsed().as_secs_f64());
    let _ = stream.shutdown(Shutdown::Write);
    if net::drain(stream, &net::after(DRAIN_TIME)).is_err() {
        net::abort_on_close(stream);
    }
    let drained = info(stream);
    let last_window = u64::from(at_end.congestion_window) * u64::from(at_end.mss);
    Poured {
        // The SYN and the opening are acknowledged too.
        bytes: at_end.bytes_acked.saturating_sub(Opening::LENGTH as u64 + 1),
        seconds,
        segments: drained.data_segments_out,
        retransmissions: drained.retransmissions,
        duplicates: drained.duplicates,
        mean_window_bytes: (window_sum + last_window) / (samples + 1),
        largest_window_bytes: largest_window.max(last_window),
        rtt_us: at_end.rtt.as_micros() as u64,
    }
}
