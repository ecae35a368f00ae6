/* Where the stubs send each region that opens in a libgomp, and the few other calls that we must see. */
#pragma once
#include "stubs.h"

Function intercept_call;
