// BYM2 for TMB. The level of `spatial` is the intercept, with a flat prior: a zero-sum constraint, or the
// other implementations' N(0, 1) prior on that level, would make the Hessian dense.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(injuries);
  DATA_VECTOR(exposure);
  DATA_IVECTOR(left);
  DATA_IVECTOR(right);
  DATA_SCALAR(icar_scale);
  PARAMETER(log_sigma);
  PARAMETER(logit_rho);
  PARAMETER_VECTOR(spatial);
  PARAMETER_VECTOR(log_rate);

  Type sigma = exp(log_sigma), rho = invlogit(logit_rho);
  Type spatial_sd = sigma * sqrt(rho / icar_scale), independent_sd = sigma * sqrt(1 - rho);
  // Half-normal and Beta(1/2, 1/2) priors, with their Jacobians.
  Type energy = sigma * sigma / 2 - log_sigma - log(rho * (1 - rho)) / 2;
  energy += Type(spatial.size() - 1) * log(spatial_sd);
  for (int edge = 0; edge < left.size(); edge++) {
    Type difference = (spatial[left[edge]] - spatial[right[edge]]) / spatial_sd;
    energy += difference * difference / 2;
  }
  for (int tract = 0; tract < injuries.size(); tract++) {
    energy -= dnorm(log_rate[tract], spatial[tract], independent_sd, true);
    energy -= dpois(injuries[tract], exposure[tract] * exp(log_rate[tract]), true);
  }
  return energy;
}
