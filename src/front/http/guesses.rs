//! Slowing down whoever guesses at a token. Each address has a few tries at once, and then two a second.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use tokio::time::Instant;

const COST: Duration = Duration::from_millis(500);
const FREE: u32 = 5;
/// Further addresses share one allowance.
const MAX_ADDRESSES: usize = 1024;

/// When each address will have paid for its wrong guesses.
#[derive(Default)]
pub(super) struct Guesses(HashMap<Option<IpAddr>, Instant>);

impl Guesses {
    /// Runs `guess` if it is this address's turn. If not, says when it will be: the answer must not be known sooner.
    pub fn attempt<T>(
        &mut self,
        from: IpAddr,
        now: Instant,
        guess: impl FnOnce() -> Option<T>,
    ) -> Result<Option<T>, Instant> {
        if self.0.len() >= MAX_ADDRESSES {
            self.0.retain(|_, paid| *paid > now);
        }
        let key = Some(network(from)).filter(|key| self.0.len() < MAX_ADDRESSES || self.0.contains_key(&Some(*key)));
        let paid = self.0.get(&key).map_or(now, |paid| now.max(*paid));
        let credit = COST * (FREE - 1);
        if paid > now + credit {
            return Err(paid - credit);
        }
        let found = guess();
        if found.is_none() {
            self.0.insert(key, paid + COST);
        }
        Ok(found)
    }
}

/// One IPv6 machine can use a whole /64.
fn network(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_five_wrong_guesses_even_the_right_one_waits_its_turn() {
        let (mut guesses, now) = (Guesses::default(), Instant::now());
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
        let (mut guesses, now) = (Guesses::default(), Instant::now());
        let tried = (0..2000_u32).filter(|n| guesses.attempt(n.to_be_bytes().into(), now, || None::<()>).is_ok());
        assert_eq!((tried.count(), guesses.0.len()), (MAX_ADDRESSES + 5, MAX_ADDRESSES + 1));
    }
}
