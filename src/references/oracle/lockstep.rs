//! One request in the oracle, paused at each stage.

use std::collections::BTreeMap;

use super::endpoint::{Endpoint, Wire};
use super::messages::{
    Advance, AskOutline, AskShares, AskTotals, BaselineUnder, ChooseAs, Close, Conclude, Evaluate, InF32,
    Inquire, Materials, Parts, Search, Supply, Token,
};
use crate::error::Result;
use crate::host::stopwatch::Work;
use crate::plan::{
    ChoiceLimits, Choices, Conclusion, Expectations, Expected, Inquiry, Noise, Outline, Pair, Roundings,
    Searched, ShareLimits, Shares,
};
use crate::tensor::{DType, Tensor};

pub struct Lockstep(pub Endpoint);

impl Expectations for Lockstep {
    fn next(&mut self) -> Result<Option<Expected>> {
        let _timing = Work::Oracle.start();
        let Some(arrival) = self.0.ask(&Advance {})? else { return Ok(None) };
        let tensor = |wire: Option<Wire>| wire.map(|wire| wire.0);
        Ok(Some(Expected {
            chained: tensor(arrival.chained),
            chained_truth: tensor(arrival.chained_truth),
            unquantised: tensor(arrival.unquantised),
            masked_rows: tensor(arrival.masked_rows),
            span: arrival.span,
            dtype: Some(arrival.dtype),
            longest_sum: arrival.longest_sum,
            is_quantised: arrival.is_quantised,
            has_choices: arrival.has_choices,
            experts: arrival.experts,
            margins: arrival.margins,
            ..Expected::new(arrival.stage, arrival.truth.0, Noise::Baseline(arrival.baseline.0))
        }))
    }

    fn choose_as(&mut self, tensor: &Tensor, limits: ChoiceLimits) -> Result<(Choices, Option<Pair>)> {
        let _timing = Work::Oracle.start();
        let chosen = self.0.ask(&ChooseAs { port: Wire(tensor.clone()), limits })?;
        Ok((chosen.choices, chosen.settled.map(Pair::from)))
    }

    fn add_totals(&self, expected: &mut Expected) -> Result<()> {
        let _timing = Work::Oracle.start();
        let totals = self.0.ask(&AskTotals {})?;
        expected.chained = totals.chained.map(|wire| wire.0);
        expected.unquantised = totals.unquantised.map(|wire| wire.0);
        Ok(())
    }

    fn supply(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        self.0.ask(&Supply { port: Wire(tensor.clone()) }).map(|()| None)
    }

    fn token(&mut self, token: u32) -> Result<u32> {
        self.0.ask(&Token { token }).map(|()| token)
    }

    fn in_f32(&self) -> Result<Option<Pair>> {
        Ok(Some(self.0.ask(&InF32 {})?.into()))
    }

    fn inquire(&self, tensor: &Tensor) -> Result<Option<Box<dyn Inquiry>>> {
        Ok(Some(Box::new(Questions(self.0.open(&Inquire { port: Wire(tensor.clone()) })?))))
    }
}

impl Drop for Lockstep {
    fn drop(&mut self) {
        let _ = self.0.ask(&Close {});
    }
}

struct Questions(Endpoint);

impl Inquiry for Questions {
    fn outline(&self) -> Result<Outline> {
        self.0.ask(&AskOutline {})
    }

    fn evaluate(&self, hypothesis: usize) -> Result<Option<Pair>> {
        Ok(self.0.ask(&Evaluate { index: hypothesis })?.map(Pair::from))
    }

    fn search(&self, seconds: f64, limits: ShareLimits) -> Result<Searched> {
        self.0.ask(&Search { seconds, limits })
    }

    fn conclude(&self, passing: &[usize], too_noisy: &[usize]) -> Result<Conclusion> {
        self.0.ask(&Conclude { passing: passing.to_vec(), too_noisy: too_noisy.to_vec() })
    }

    fn shares(&self, limits: ShareLimits, modules: &[String]) -> Result<Shares> {
        self.0.ask(&AskShares { limits, modules: modules.to_vec() })
    }

    fn baseline_under(
        &self,
        modules: &[(String, DType)],
        cache_dtype: Option<DType>,
        roundings: &Roundings,
    ) -> Result<Tensor> {
        let (module_dtypes, roundings) = (modules.to_vec(), roundings.clone());
        Ok(self.0.ask(&BaselineUnder { module_dtypes, cache_dtype, roundings })?.0)
    }

    fn materials(&self) -> Result<Vec<(String, Tensor)>> {
        Ok(self.0.ask(&Materials {})?.into_iter().map(|(name, tensor)| (name, tensor.0)).collect())
    }

    fn parts(&self) -> Result<BTreeMap<String, Pair>> {
        Ok(self.0.ask(&Parts {})?.into_iter().map(|(name, pair)| (name, pair.into())).collect())
    }
}
