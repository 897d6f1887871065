//! Slowing down whoever guesses at a token. Each address has a few tries at once, and then two a second.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use tokio::time::Instant;

/// Each wrong guess costs its address this much time.
const COST: Duration = Duration::from_millis(500);
/// An address may make this many wrong guesses before it has to wait.
const BURST: u32 = 5;
/// Further addresses share one allowance.
const MAX_ADDRESSES: usize = 1024;

#[derive(Default)]
pub(super) struct GuessLimiter {
    /// This says when each network will have paid for its wrong guesses. `None` stands for all that found no room.
    paid_at: HashMap<Option<IpAddr>, Instant>,
}

impl GuessLimiter {
    /// Runs `guess` if it is this address's turn. If not, returns when it will be: the answer must not be known sooner.
    pub fn attempt<T>(
        &mut self,
        from: IpAddr,
        now: Instant,
        guess: impl FnOnce() -> Option<T>,
    ) -> Result<Option<T>, Instant> {
        if self.paid_at.len() >= MAX_ADDRESSES {
            self.paid_at.retain(|_, paid_at| *paid_at > now);
        }
        let mut key = Some(network(from));
        if self.paid_at.len() >= MAX_ADDRESSES && !self.paid_at.contains_key(&key) {
            key = None;
        }
        let paid_at = self.paid_at.get(&key).map_or(now, |paid_at| now.max(*paid_at));
        let credit = COST * (BURST - 1);
        if paid_at > now + credit {
            return Err(paid_at - credit);
        }
        let found = guess();
        if found.is_none() {
            self.paid_at.insert(key, paid_at + COST);
        }
        Ok(found)
    }
}

/// Returns the network that an address counts as. One IPv6 machine can use a whole /64.
fn network(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & (u128::MAX << 64)).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_five_wrong_guesses_even_the_right_one_waits_its_turn() {
        let mut guesses = GuessLimiter::default();
        let now = Instant::now();
        let from = |text: &str| text.parse().unwrap();
        for host in 0..5 {
            assert_eq!(guesses.attempt(from(&format!("fd00::{host}")), now, || None::<()>), Ok(None));
        }
        assert_eq!(guesses.attempt(from("fd00::9"), now, || Some(())), Err(now + COST));
        assert_eq!(guesses.attempt(from("fd01::9"), now, || Some(())), Ok(Some(())));
        assert_eq!(guesses.attempt(from("fd00::9"), now + COST, || Some(())), Ok(Some(())));
    }

    #[test]
    fn many_addresses_gain_neither_memory_nor_guesses() {
        let mut guesses = GuessLimiter::default();
        let now = Instant::now();
        let tried = (0..2000_u32).filter(|n| guesses.attempt(n.to_be_bytes().into(), now, || None::<()>).is_ok());
        assert_eq!((tried.count(), guesses.paid_at.len()), (MAX_ADDRESSES + 5, MAX_ADDRESSES + 1));
    }
}
